"""Parts for any attention kernel in Pallas Mosaic GPU.

    Launching         launch, lowering_cache
    Sharing the work  tile_scheduler, stream_k, split_queue, query_rows, partial_result, combine
    Moving tiles      tile, pipeline, sequence_tensor, converter, staging
    A tile's scores   masking, terms, logits, elementwise, softmax
    Underneath        ptx, and internals for all that comes from Pallas and MLIR

A warpgroup is four warps, or 128 threads. Code here is written for one warpgroup, which holds 64
rows of a matrix in its registers. A block has one producer warpgroup, which loads tiles by TMA,
and several consumers, which compute.
"""
