"""Where adapters are kept: a folder or S3, behind one small interface."""
