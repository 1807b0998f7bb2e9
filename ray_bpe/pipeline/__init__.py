"""One run, on the driver: plan, count, merge and publish, replacing whatever is lost."""
