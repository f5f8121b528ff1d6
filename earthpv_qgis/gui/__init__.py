"""The dock, dialogs and map tools. They call algorithms or workflows."""
