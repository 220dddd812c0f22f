"""One stock agent for each library, as a program for the `command` env. Only the URL, key and model name are ours."""

import json
import os
import sys

MODEL = os.environ["OPENAI_MODEL"]


def stock(item: str) -> int:
    """How many of an item the shop has.

    Args:
        item: Its name, in the plural.
    """
    return {"pears": 7001}[item]


def openai_agents(question):
    from agents import Agent, Runner, function_tool

    agent = Agent(name="Clerk", instructions="Use the tools.", model=MODEL, tools=[function_tool(stock)])
    return Runner.run_sync(agent, question).final_output


def langgraph(question):
    from langchain_openai import ChatOpenAI
    from langgraph.prebuilt import create_react_agent

    agent = create_react_agent(ChatOpenAI(model=MODEL), [stock])
    return agent.invoke({"messages": [("user", question)]})["messages"][-1].content


def smolagents(question):
    from smolagents import OpenAIModel, ToolCallingAgent, tool

    return ToolCallingAgent([tool(stock)], OpenAIModel(MODEL)).run(question)


if __name__ == "__main__":
    os.environ.update(OPENAI_AGENTS_DISABLE_TRACING="1", LANGSMITH_TRACING="false", HF_HUB_OFFLINE="1")
    answer = globals()[sys.argv[1]](json.load(sys.stdin)["question"])
    print(float(answer == "There are 7001."))
