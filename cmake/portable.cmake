# A toolchain file for the folder WAYPOST_TOOLCHAIN, which scripts/toolchain.sh makes.
list(APPEND CMAKE_TRY_COMPILE_PLATFORM_VARIABLES WAYPOST_TOOLCHAIN)
get_filename_component(CMAKE_SYSTEM_PROCESSOR ${WAYPOST_TOOLCHAIN} NAME)
set(CMAKE_SYSTEM_NAME Linux)

set(target ${CMAKE_SYSTEM_PROCESSOR}-conda-linux-gnu)
set(CMAKE_C_COMPILER ${WAYPOST_TOOLCHAIN}/compiler/bin/${target}-gcc)
set(CMAKE_CXX_COMPILER ${WAYPOST_TOOLCHAIN}/compiler/bin/${target}-g++)
set(CMAKE_CROSSCOMPILING_EMULATOR qemu-${CMAKE_SYSTEM_PROCESSOR} -L
  ${WAYPOST_TOOLCHAIN}/compiler/${target}/sysroot)
foreach(kind EXE SHARED MODULE)
  set(CMAKE_${kind}_LINKER_FLAGS_INIT "-static-libgcc -Wl,--gc-sections,--exclude-libs,libstdc++.a")
endforeach()

set(CMAKE_FIND_ROOT_PATH ${WAYPOST_TOOLCHAIN}/prefix)
set(CMAKE_FIND_ROOT_PATH_MODE_LIBRARY ONLY)
set(CMAKE_FIND_ROOT_PATH_MODE_PACKAGE ONLY)
set(PKG_CONFIG_ARGN --static)
set(ENV{PKG_CONFIG_LIBDIR} ${WAYPOST_TOOLCHAIN}/prefix/lib/pkgconfig)
unset(ENV{PKG_CONFIG_PATH})
