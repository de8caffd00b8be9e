"""The parts of language_model.py: the text, the recipes, the model and its checkpoint."""
