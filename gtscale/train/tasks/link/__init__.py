"""Link prediction: the task, the links that each step scores, their negatives, and the metrics."""
