"""Language models: exporting one from its step, and generating with the export."""
