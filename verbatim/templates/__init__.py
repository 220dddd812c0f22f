"""What chat_template.py is built on: rendering messages, and reading replies, under any template.

The templates that comments name, such as gptoss, are files in the chat_templates folder of the trl package.
"""
