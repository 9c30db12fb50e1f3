TESTS += %D%/clients_test.sh
EXTRA_DIST += \
    %D%/clients.sh \
    %D%/clients_test.sh \
    %D%/mpi4py_program.py \
    %D%/mpi_program.c \
    %D%/mpi_windows_program.c \
    %D%/shmem_program.c
