# The raw limits are a library too, so that the Python benchmarks time the very same code.
add_library(bench_raw SHARED raw.c)
target_link_libraries(bench_raw PRIVATE Threads::Threads)
set_target_properties(bench_raw PROPERTIES C_VISIBILITY_PRESET default)

foreach(name engine parts)
  if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/${name}.c)
    add_executable(bench_${name} ${name}.c)
    target_link_libraries(bench_${name} PRIVATE waypost_static bench_raw Threads::Threads)
  endif()
endforeach()
