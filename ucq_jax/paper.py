"""The paper's study, which the presets in configs/ select from."""

from ucq_jax.settings import Settings

FIGURE_1_SUBJECTS = (
    "clinical_knowledge",
    "college_chemistry",
    "college_medicine",
    "professional_medicine",
    "machine_learning",
    "computer_security",
    "anatomy",
    "formal_logic",
)
FIGURE_2_SUBJECTS = (
    "health",
    "math",
    "business",
    "history",
    "chemistry",
    "biology",
    "psychology",
    "law",
)
STUDY = Settings(
    models=(
        "lmsys/vicuna-7b-v1.5",
        "lmsys/vicuna-13b-v1.5",
        "Qwen/Qwen2.5-3B-Instruct",
        "Qwen/Qwen2.5-7B-Instruct",
        "meta-llama/Llama-3.1-8B-Instruct",
        "meta-llama/Llama-3.2-1B",
    ),
    datasets=("mmlu", "medmcqa", "mmlu_pro", "medqa"),
    splits=100,
    figure_subjects=FIGURE_1_SUBJECTS + FIGURE_2_SUBJECTS,
    out="results/paper",
)
