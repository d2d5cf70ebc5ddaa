"""What an edge does for A2A besides judging it: webhooks, lists of tasks, cards and transformers' jobs."""
