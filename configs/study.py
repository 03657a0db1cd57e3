"""Four current open models on seeded samples of MMLU and MedMCQA.

    ucq run --config=study

Downloads 17 GB of weights once. docs/study.md has the results.
"""

from ucq_jax import Settings

# The published results use 40 of MMLU's 57 subjects, and all of MedMCQA's.
_SUBJECTS = """
    abstract_algebra, anatomy, clinical_knowledge, college_biology, college_chemistry,
    college_mathematics, college_medicine, college_physics, computer_security,
    conceptual_physics, econometrics, electrical_engineering, formal_logic, global_facts,
    high_school_european_history, high_school_geography, high_school_government_and_politics,
    high_school_macroeconomics, high_school_mathematics, high_school_microeconomics,
    high_school_physics, high_school_psychology, high_school_statistics,
    high_school_world_history, human_aging, human_sexuality, international_law, jurisprudence,
    logical_fallacies, machine_learning, medical_genetics, miscellaneous, moral_scenarios,
    philosophy, prehistory, professional_law, professional_medicine, professional_psychology,
    sociology, us_foreign_policy,
    Anaesthesia, Anatomy, Biochemistry, Dental, ENT, Forensic_Medicine,
    Gynaecology_&_Obstetrics, Medicine, Microbiology, Ophthalmology, Orthopaedics, Pathology,
    Pediatrics, Pharmacology, Physiology, Psychiatry, Radiology, Skin,
    Social_&_Preventive_Medicine, Surgery, Unknown
"""


def get_config() -> Settings:
    return Settings(
        models=(
            "allenai/OLMo-2-0425-1B-Instruct",
            "ibm-granite/granite-3.3-2b-instruct",
            "HuggingFaceTB/SmolLM3-3B",
            "ibm-granite/granite-3.1-1b-a400m-instruct",
        ),
        datasets=("mmlu", "medmcqa"),
        subjects=tuple(name.strip() for name in _SUBJECTS.split(",")),
        limit=400,
        out="results/study",
    )
