cmake_minimum_required(VERSION 4.4)
project(client C)

find_package(ucx 1.15 REQUIRED)
add_executable(client client.c)
target_link_libraries(client ucx::ucp ucx::uct ucx::ucs)
