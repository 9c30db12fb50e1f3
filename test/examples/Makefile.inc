check_PROGRAMS += docs/examples/counter docs/examples/hello
docs_examples_counter_LDFLAGS = -no-install
docs_examples_counter_LDADD = libucp.la libucs.la
docs_examples_hello_LDFLAGS = -no-install
docs_examples_hello_LDADD = libucp.la libucs.la

TESTS += %D%/tutorial_test.sh
