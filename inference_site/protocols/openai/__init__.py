"""OpenAI's chats and completions. The other protocols for conversations are translated into its chat."""
