"""The start of a conversation, for tests of rendering."""

OPENING = [{"role": "user", "content": "What is the weather?"}]
