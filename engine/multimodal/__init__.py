"""Plans how pictures and clips stand in a prompt, and prepares their pixels."""
