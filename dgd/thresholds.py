"""The sizes at which work takes another path. Tests lower them, so read them as attributes."""

TILE_ROWS = 2**16  # the most rows in a tile
BLOCK_BYTES = 2**23  # the least in a block
CHUNK_BYTES = 2**24  # of a store that dgd writes
CSV_PIECE_BYTES = 2**22  # parsed by one thread
PARQUET_PIECE_BYTES = 2**23
SPILL_BYTES = 2**25  # parsed rows beyond this go to a temporary file
STREAM_BYTES = 2**25  # larger files are fitted as they are parsed, if one pass will do
LOCAL_MERGE_BYTES = 2**22  # larger totals are merged by the workers
MANY_LEVELS = 256  # a category this large is eliminated from XᵀX
UNASKED_SUMMARY_TERMS = 5000  # beyond this, standard errors are made only on request
