"""The write path: the live graph, its version lock, and the tasks that change or maintain it."""
