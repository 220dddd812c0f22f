"""The OpenAI-compatible endpoint through which an `AgentEnv` plays. Only such an env imports this."""
