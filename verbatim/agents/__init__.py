"""The OpenAI-compatible endpoint through which an `AgentEnv` plays. Only such an env imports this."""

import importlib.util

from verbatim.user_error import UserError

if importlib.util.find_spec("openai") is None:
    raise UserError("an agent needs an optional package. Run: pip install openai")
