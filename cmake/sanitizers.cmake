# Builds _core with the sanitizers named in PYTBBOBS_SANITIZE.
if(PYTBBOBS_SANITIZE)
  # No vptr check: oneTBB's headers cast a task that they have just destroyed.
  target_compile_options(_core PRIVATE -fsanitize=${PYTBBOBS_SANITIZE} -fno-sanitize=vptr
    -fno-sanitize-recover=all -fno-omit-frame-pointer)
  target_link_options(_core PRIVATE -fsanitize=${PYTBBOBS_SANITIZE})
endif()

if(PYTBBOBS_SANITIZE STREQUAL "thread")
  # Sends each entry point of libtbb that this file defines a name for to its wrapper there.
  file(STRINGS src/cpp/tbb_private/thread_sanitizer.cpp wrapped REGEX "^#define [A-Z_]+ \"")
  list(TRANSFORM wrapped REPLACE ".*\"(.*)\"" "LINKER:--wrap=_ZN3tbb6detail2r1\\1")
  target_link_options(_core PRIVATE ${wrapped})
  # Our one fence orders nothing but libtbb's own data.
  target_compile_options(_core PRIVATE -Wno-tsan)
endif()
