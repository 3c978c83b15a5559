# Each test_*.c is one cmocka program. They link the static library, so they can reach internals.
# Those named test_slow_* run only in `make test-slow`.
pkg_check_modules(cmocka QUIET IMPORTED_TARGET cmocka)
if(NOT cmocka_FOUND)
  message(FATAL_ERROR "cmocka is missing. On Debian or Ubuntu:\n  sudo apt-get install libcmocka-dev")
endif()

file(GLOB support_sources CONFIGURE_DEPENDS support/*.c)
add_library(test_support STATIC ${support_sources})
target_include_directories(test_support PUBLIC . ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(test_support PUBLIC waypost_static PkgConfig::cmocka ${WAYPOST_DEPENDENCIES})

file(GLOB test_sources CONFIGURE_DEPENDS test_*.c)
foreach(source ${test_sources})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE test_support)
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES TIMEOUT 600 FAIL_REGULAR_EXPRESSION "\\[  SKIPPED \\]")
  if(name MATCHES "^test_slow_")
    set_tests_properties(${name} PROPERTIES LABELS slow)
  endif()
endforeach()

# The longest starts first, so that the others run beside it.
set_tests_properties(test_faults PROPERTIES COST 100)

# See support/memory.h.
foreach(function malloc calloc aligned_alloc realloc strdup strndup free mmap munmap pthread_create
    pthread_join)
  target_link_options(test_faults PRIVATE LINKER:--wrap=${function})
  target_link_options(test_mirror_faults PRIVATE LINKER:--wrap=${function})
endforeach()

# See support/bucket.h.
foreach(name test_stores test_mirror_faults)
  target_link_options(${name} PRIVATE LINKER:--wrap=wp_http_send)
endforeach()

if(WAYPOST_PYTHON)
  find_package(Python 3.11 REQUIRED COMPONENTS Development.SABIModule)
  file(GLOB extension_sources ${PROJECT_SOURCE_DIR}/python/ext/*.c)
  add_library(stores_contract OBJECT test_stores.c)
  target_link_libraries(stores_contract PRIVATE test_support)
  target_compile_definitions(stores_contract PRIVATE main=run_contract)
  target_compile_options(stores_contract PRIVATE -Wno-missing-prototypes)
  Python_add_library(stores_in_python MODULE USE_SABI 3.11 stores_in_python.c ${extension_sources})
  target_link_libraries(stores_in_python PRIVATE stores_contract test_support)
  target_link_options(stores_in_python PRIVATE LINKER:--wrap=wp_http_send,--exclude-libs,ALL)
endif()
