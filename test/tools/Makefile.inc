TESTS += %D%/compare_test.sh %D%/info_test.sh %D%/perftest_test.sh

# A preloaded library that corrupts one message, to test --verify. -module forces a shared object.
check_LTLIBRARIES += %D%/corrupt_message.la
%C%_corrupt_message_la_LDFLAGS = -module -avoid-version -rpath /nowhere
%C%_corrupt_message_la_SOURCES = %D%/corrupt_message.c
