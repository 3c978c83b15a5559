add_executable(charlm charlm.c)
target_link_libraries(charlm PRIVATE waypost_static m)
