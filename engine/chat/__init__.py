"""Text, chats, pictures and clips to token ids and tiles. Only resizing needs torch."""
