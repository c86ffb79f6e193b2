"""The closed-form head: a classifier's last layer, solved on all data so far from running sums."""
