name: research
description: Researches a topic, and writes a report that names its sources
agent_lifecycle: refresh
params:
  topic: {range: string, required: true, examples: [leap seconds]}
system_instructions: You are a careful researcher. Keep every file in {{workdir}}, and cite only what you have read.

subtasks:
  questions:
    instructions: List in QUESTIONS.md what a report on {{topic}} must answer.
    checks:
      - test -s QUESTIONS.md

  read:
    instructions: Answer the next question of QUESTIONS.md that NOTES.md lacks. Add the answer there, with its source.
    context_refresh: true
    loop_until:
      status: ALL_ANSWERED
      message: Say ALL_ANSWERED when no question is left.

  write:
    preconditions:
      files_exist: {patterns: [NOTES.md]}
    instructions: Write REPORT.md on {{topic}} from NOTES.md.
    success_criteria:
      python: |
        result = "## Sources" in open("{{workdir}}/REPORT.md").read()
      max_retries: 2
      retry_message: The report must end with a section headed `## Sources`.
