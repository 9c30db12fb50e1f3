TESTS += %D%/run
EXTRA_DIST += \
    %D%/asyncio_test.py \
    %D%/dlpack_test.py \
    %D%/examples_test.py \
    %D%/lifetime_test.py \
    %D%/list_test.py \
    %D%/main.py \
    %D%/memory_test.py \
    %D%/message_test.py \
    %D%/run \
    %D%/support.py \
    %D%/timeout_test.py \
    contrib/compare-python \
    docs/examples/python/counter.py \
    docs/examples/python/hello.py \
    docs/examples/python/service.py \
    docs/python.md
