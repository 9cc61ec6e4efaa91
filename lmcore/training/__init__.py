"""Models, optimizers, schedules and the loop that trains them."""
