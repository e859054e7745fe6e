# The CPU kernels: one shared library, loaded through ctypes. Where it cannot be built, nxgraph
# installs without it and runs the portable HLO.
cmake_minimum_required(VERSION 3.20)
project(nxgraph LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER OR WIN32 OR NOT CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|amd64|aarch64|arm64)$")
  message(WARNING "nxgraph's CPU kernels need GCC or Clang, on x86-64 or arm64: installing without them.")
  return()
endif()
enable_language(CXX)

find_package(Threads REQUIRED)
find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import importlib.resources as r; print(r.files('jaxlib') / 'include')"
  OUTPUT_VARIABLE xla_headers OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# No contraction: a result must not depend on where the compiler chose to fuse a multiply and an add.
add_compile_options(-Wall -Wextra -ffp-contract=off -fno-math-errno)
include_directories(kernels)

file(GLOB plain CONFIGURE_DEPENDS kernels/*.cc kernels/calls/*.cc)
add_library(nxgraph_kernels MODULE ${plain})
target_include_directories(nxgraph_kernels SYSTEM PRIVATE "${xla_headers}")
target_link_libraries(nxgraph_kernels PRIVATE Threads::Threads)
install(TARGETS nxgraph_kernels LIBRARY DESTINATION nxgraph/native)

file(GLOB vectorised CONFIGURE_DEPENDS kernels/vectorised/*.cc)
function(add_instruction_set name)
  add_library(${name} OBJECT ${vectorised})
  target_compile_definitions(${name} PRIVATE NX_ISA=${name})
  target_compile_options(${name} PRIVATE ${ARGN})
  target_link_libraries(nxgraph_kernels PRIVATE ${name})
endfunction()

add_instruction_set(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|amd64")
  add_instruction_set(avx2 -mavx2 -mfma -mf16c)
  add_instruction_set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
endif()

# Compiled programs are cached under this hash, so they never meet kernels of another version.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS kernels/*.cc kernels/*.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${sources})
foreach(source IN LISTS sources)
  file(SHA256 "${source}" file_hash)
  string(SHA256 sources_hash "${sources_hash}${file_hash}")
endforeach()
set_property(SOURCE kernels/dispatch.cc PROPERTY COMPILE_DEFINITIONS NX_SOURCES_HASH="${sources_hash}")
