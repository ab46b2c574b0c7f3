"""Conversations: chat templates, the assistant's spans in what they write, and their control tokens."""
