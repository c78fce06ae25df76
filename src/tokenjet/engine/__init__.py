"""The step loop, and the two ways to drive it from Python: `LLM` and `AsyncLLM`.

A prompt goes through `Intake` to `Request`s, through `StepLoop` to `StepUpdate`s, and through
`Answers` to a `RequestOutput`. The loop shares nothing with the other two but those messages, so
it may run in another thread or process. Only `start_loop` imports torch.
"""
