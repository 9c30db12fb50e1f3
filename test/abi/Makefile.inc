TESTS += %D%/abi_test.sh
EXTRA_DIST += %D%/abi_test.sh %D%/compare_headers.py
