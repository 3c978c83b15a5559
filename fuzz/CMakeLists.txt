# Each fuzz_*.c is one libFuzzer program. They link the static library, so they can reach internals.
# run.sh builds and runs them.
if(NOT CMAKE_C_COMPILER_ID MATCHES "Clang")
  message(FATAL_ERROR "Fuzzing needs clang. Use fuzz/run.sh, or pass -DCMAKE_C_COMPILER=clang.")
endif()

add_library(fuzz_support STATIC support.c)
target_include_directories(fuzz_support PUBLIC . ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(fuzz_support PUBLIC waypost_static ${WAYPOST_DEPENDENCIES})

file(GLOB fuzz_sources CONFIGURE_DEPENDS fuzz_*.c)
foreach(source ${fuzz_sources})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE fuzz_support)
  target_link_options(${name} PRIVATE -fsanitize=fuzzer)
endforeach()
