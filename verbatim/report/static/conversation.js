// One episode's task, metrics and messages.

const STOP_REASONS = {
  done: "The env ended it.",
  max_turns: "It reached the limit on turns.",
  context: "It reached the context limit.",
  timeout: "The env timed out.",
  error: "It failed.",
};
const isScored = (episode) => Object.keys(episode.rewards).length > 0;

function factList(id, heading, facts) {
  const entries = Object.entries(facts ?? {});
  if (!entries.length) return [];
  const items = entries.flatMap(([name, value]) => [make("dt", {}, name), make("dd", {}, asText(value))]);
  return [make("h4", {}, heading), make("dl", { id, className: "facts" }, items)];
}

function pictureElement(name) {
  const isKnown = typeof name === "string" && Object.hasOwn(pictures, name);
  const picture = isKnown ? pictures[name] : { problem: "A picture is not shown: its name is not 32 hex digits." };
  if (picture.src) return make("img", { src: picture.src, alt: `picture ${name}` });
  return make("span", { className: "no-picture" }, picture.problem);
}

// A message's content is text, or a list of texts and pictures.
function contentNodes(content) {
  if (content == null) return [];
  if (!Array.isArray(content)) return [asText(content)];
  return content.map((part) => {
    if (part?.type === "image") return pictureElement(part.image);
    return asText(part?.type === "text" ? part.text : part);
  });
}

function messageElement(episode, place) {
  const message = episode.messages[place];
  const turnIndex = episode.contexts.findIndex((context) => context.reply === place);
  const turn = episode.turns[turnIndex];
  let heading = turn?.role || message.role;
  if (turn) heading += ` · turn ${turnIndex + 1}`;
  if (turn && isScored(episode)) heading += ` · reward ${short(turn.reward)}`;
  if (turn?.given) heading += " · given by a restart";
  if (turn && !turn.trained) heading += " · not trained";
  const reasoning = message.reasoning_content ?? message.reasoning ?? message.thinking ?? "";
  return make(
    "div",
    { className: turn ? "message sampled" : "message" },
    note(heading),
    make("div", { className: "reasoning" }, reasoning),
    contentNodes(message.content),
    (message.tool_calls ?? []).map((call) => make("div", {}, make("code", {}, JSON.stringify(call.function)))),
  );
}

function toolFact(tool, place) {
  const { name = place, ...schema } = tool.function ?? tool;
  return [name, schema];
}

function showConversation(episode) {
  const shortened = (numbers) => Object.fromEntries(numbers.map(([name, value]) => [name, short(value)]));
  const earned = Object.entries(episode.role_rewards).filter(([role]) => role && isScored(episode));
  const reward = isScored(episode) ? `reward ${rewardsText(episode.rewards).replaceAll("\n", ", ")}` : "no reward";
  const parts = [
    note([episode.env, episode.source, reward].filter(Boolean).join(" · ")),
    note(STOP_REASONS[episode.stop_reason] ?? episode.stop_reason),
    ...factList("task", "Task", episode.task),
    ...factList("env-metrics", "The env's metrics", shortened(Object.entries(episode.metrics))),
    ...factList("tools", "Tools", Object.fromEntries(episode.tools.map(toolFact))),
    ...factList("roles", "What each role earned", shortened(earned)),
    ...factList("hint", "What only the teacher saw", episode.hint ? { hint: episode.hint } : {}),
  ];
  const contextStarts = new Set(episode.contexts.map((context) => context.start));
  for (const place of episode.messages.keys()) {
    if (place > 0 && contextStarts.has(place)) {
      parts.push(make("div", { className: "rewrite context" }, "A new context: the model sees only what follows."));
    }
    parts.push(messageElement(episode, place));
  }
  if (episode.error) parts.push(make("div", { className: "message error" }, episode.error));
  byId("conversation").replaceChildren(make("div", {}, parts));
  byId("conversation").scrollTop = 0;
}
