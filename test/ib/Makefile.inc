if HAVE_VERBS
check_PROGRAMS += %D%/ib_test
TESTS += %D%/ib_test.sh
%C%_ib_test_CPPFLAGS = $(TEST_CPPFLAGS)
%C%_ib_test_LDFLAGS = -no-install
%C%_ib_test_LDADD = test/failure/libsupport.la $(test_uct_uct_test_LDADD) -libverbs -lmlx5
%C%_ib_test_SOURCES = \
    %D%/cost_test.cc \
    %D%/ep_qp.c \
    %D%/ep_qp.h \
    %D%/hosts_test.cc \
    %D%/model.h \
    %D%/ucp_test.cc \
    %D%/uct_test.cc \
    %D%/wqe_test.cc \
    test/uct/fixture.cc
endif
EXTRA_DIST += %D%/ib_test.sh contrib/check-rdma
