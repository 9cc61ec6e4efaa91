"""The stages that turn a recipe's files into a published dataset. Each is a function of earlier stages' records."""
