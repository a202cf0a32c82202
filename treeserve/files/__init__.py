"""Tables as people save them, read and written in flat memory."""
