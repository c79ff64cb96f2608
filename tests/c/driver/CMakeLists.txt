# Whatever links the stand-in finds standin.h, and the library's file as EBB_STANDIN_PATH.
file(GLOB standin_sources CONFIGURE_DEPENDS standin_*.c fronts/*.c)
add_library(ebb_standin SHARED ${standin_sources})
target_include_directories(ebb_standin PUBLIC .
                           PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(ebb_standin PRIVATE Threads::Threads)
target_compile_definitions(ebb_standin INTERFACE EBB_STANDIN_PATH="$<TARGET_FILE:ebb_standin>")

add_library(ebb_opened STATIC opened.c)
target_include_directories(ebb_opened PUBLIC ${PROJECT_SOURCE_DIR}/tests/c)
target_link_libraries(ebb_opened PUBLIC ebbtide_static ebb_standin PkgConfig::CMOCKA)
target_link_options(ebb_opened INTERFACE -Wl,--wrap=uname)

add_library(ebb_framework SHARED framework.c)
target_link_libraries(ebb_framework PRIVATE ebb_standin)

ebb_test(standin)
ebb_test(fronts)
ebb_test(back_end WRAP malloc)
foreach(name standin fronts back_end)
  target_link_libraries(test_${name} PRIVATE ebb_opened)
endforeach()
add_dependencies(test_back_end ebb_framework)
target_compile_definitions(test_back_end PRIVATE FRAMEWORK_PATH="$<TARGET_FILE:ebb_framework>")
ebb_test_other_back_ends(back_end)

# The kernel's headers have a cuda.h too, so look for a neighbour of the right one.
file(GLOB wheel_headers ${PROJECT_SOURCE_DIR}/.venv/lib/*/site-packages/nvidia/*/include)
find_path(EBB_CUDA_INCLUDE cudaTypedefs.h
          HINTS ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda ${wheel_headers} PATH_SUFFIXES include)
ebb_test(cuda_declarations)
set_tests_properties(cuda_declarations PROPERTIES SKIP_RETURN_CODE 77)
if(EBB_CUDA_INCLUDE)
  target_include_directories(test_cuda_declarations SYSTEM PRIVATE ${EBB_CUDA_INCLUDE})
  target_compile_definitions(test_cuda_declarations PRIVATE EBB_HAS_CUDA_H)
  get_filename_component(header ${EBB_CUDA_INCLUDE}/cuda.h REALPATH)
  get_filename_component(toolkit ${header}/../.. ABSOLUTE)
  find_file(EBB_CUDA_STUB libcuda.so PATHS ${toolkit} PATH_SUFFIXES lib/stubs lib64/stubs
            NO_DEFAULT_PATH)
  if(EBB_CUDA_STUB)
    target_compile_definitions(test_cuda_declarations PRIVATE EBB_CUDA_STUB="${EBB_CUDA_STUB}")
  endif()
endif()
