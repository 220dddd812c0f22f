// A stock agent on Vercel's AI SDK, as a program for the `command` env. The SDK finds the URL and key by itself.
import { readFileSync } from "node:fs";

import { openai } from "@ai-sdk/openai";
import { generateText, stepCountIs, tool } from "ai";
import { z } from "zod";

const stock = tool({
  description: "How many of an item the shop has.",
  inputSchema: z.object({ item: z.string() }),
  execute: async ({ item }) => ({ pears: 7001 })[item],
});

const task = JSON.parse(readFileSync(0, "utf8"));
const result = await generateText({
  model: openai(process.env.OPENAI_MODEL),
  prompt: task.question,
  tools: { stock },
  stopWhen: stepCountIs(4),
});
console.log(result.text === "There are 7001." ? 1 : 0);
