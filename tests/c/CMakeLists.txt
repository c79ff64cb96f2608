find_package(PkgConfig REQUIRED)
pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)

# The compilers do not agree on macros of their own for these.
if(EBB_SANITIZE)
  add_compile_definitions(SANITIZED)
endif()
if(EBB_SANITIZE MATCHES thread)
  add_compile_definitions(THREADS_CHECKED)
endif()

# ebb_test(NAME [SOURCES files...] [WRAP functions...]) builds test_NAME.c of the calling folder.
# A wrapped function of src/os/ is replaced by the test's __wrap_ version: that injects faults.
function(ebb_test name)
  cmake_parse_arguments(TEST "" "" "SOURCES;WRAP" ${ARGN})
  add_executable(test_${name} test_${name}.c ${TEST_SOURCES})
  target_include_directories(test_${name} PRIVATE ${PROJECT_SOURCE_DIR}/tests/c)
  target_link_libraries(test_${name} PRIVATE ebbtide_static PkgConfig::CMOCKA)
  foreach(function IN LISTS TEST_WRAP)
    target_link_options(test_${name} PRIVATE -Wl,--wrap=${function})
  endforeach()
  add_test(NAME ${name} COMMAND test_${name})
  set_tests_properties(${name} PROPERTIES TIMEOUT 300)
endfunction()

# Runs that test's program on HIP and on ACL too, as NAME_hip and NAME_acl: see driver/opened.h.
function(ebb_test_other_back_ends name)
  foreach(back_end HIP ACL)
    string(TOLOWER ${name}_${back_end} variant)
    add_test(NAME ${variant} COMMAND test_${name})
    set_tests_properties(${variant} PROPERTIES TIMEOUT 300
                         ENVIRONMENT "STANDIN_BACK_END=${back_end};${ARGN}")
  endforeach()
endfunction()

file(GLOB suites CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(suite IN LISTS suites)
  get_filename_component(folder ${suite} DIRECTORY)
  add_subdirectory(${folder})
endforeach()

# Each ROOM/compare_NAME.c is a test as well: see comparing.h.
file(GLOB comparisons CONFIGURE_DEPENDS */compare_*.c)
foreach(source IN LISTS comparisons)
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_include_directories(${name} PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
  target_link_libraries(${name} PRIVATE ebbtide_static)
  add_test(NAME ${name} COMMAND ${name})
endforeach()
