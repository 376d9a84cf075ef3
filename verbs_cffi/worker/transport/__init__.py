"""Creates and connects the queues of each transport."""
