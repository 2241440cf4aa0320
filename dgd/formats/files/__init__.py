"""CSV, Parquet and svmlight files."""
