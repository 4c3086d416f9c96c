"""One file a framework. Optional frameworks are imported only here."""
