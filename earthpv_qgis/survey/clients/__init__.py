"""The programs in which reviewers rate roofs, behind one interface."""
