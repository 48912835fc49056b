# Gates a merge request. The job's image has llmbench, and earlier jobs built both servers.
speed:
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
  script:
    - >-
      llmbench ab --concurrency 4 --warmup 4 --max-regression 10% --out llmbench-run
      --baseline 'base/server --port {port}' --candidate 'build/server --port {port}'
  after_script:
    - llmbench report llmbench-run --format junit > llmbench-run/gate.xml
  artifacts:
    when: always
    expose_as: llmbench report
    paths: [llmbench-run/report.html]
    reports:
      junit: llmbench-run/gate.xml
