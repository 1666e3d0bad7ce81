"""From a model's norms and unlabeled batches to a row of the table. One file a way of adapting. Internal."""
