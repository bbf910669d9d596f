"""How text is prepared for a model, as far as both the store and the executor need to know."""
