"""A static site on which a language model chats, in the browser."""
