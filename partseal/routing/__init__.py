"""What agents can process, who is linked to whom, and the cheapest path that the policy allows."""
