import pytest

from engine.data.labels.classes import positive_of

HEALTHY_THEN_ILL = """
0/1 -1/1 0.0/1.0 class_0/class_1 B/M N/Y n/p False/True no/yes ER-/ER+ NORMAL/PNEUMONIA
Normal/COVID no_cancer/cancer non-melanoma/melanoma nonmelanoma/melanoma Uninfected/Parasitized
nevus/melanoma without_x/with_x IDC_neg/IDC_pos not_x/x normal/not_normal healthy/unhealthy
synthetic_normal/synthetic_tumour benign_tumor/malignant_tumor notumor/glioma stroma/tumor
NonDemented/MildDemented No_Finding/Effusion normal/abnormal normal/nodule normal/nocardiosis
tumour_free/tumour control/case 0_normal/1_drusen absent/present non-COVID/COVID-19 No_DR/DR
"""
SILENT = """
1/2 0/2 a/b F/M cat/dog bacterial/viral benign/normal glioma/meningioma covid/pneumonia
melanoma/bcc cancer/tuberculosis viral_pneumonia/bacterial_pneumonia nevus/normal low/high
triple_negative/luminal non_small_cell_carcinoma/adenocarcinoma north/south a/b/cancer
"""


@pytest.mark.parametrize("pair", HEALTHY_THEN_ILL.split())
def test_the_positive_class_is_the_disease(pair):
    healthy, ill = pair.split("/")
    assert positive_of((healthy, ill), "") == positive_of((ill, healthy), "") == ill


@pytest.mark.parametrize("names", SILENT.split())
def test_names_that_do_not_say_give_no_positive_class(names):
    assert positive_of(names.split("/"), "") == ""


def test_a_chosen_class_matches_in_any_case_and_unicode_form():
    assert positive_of(("Bénin", "x"), "be\u0301nin") == "Bénin"
    assert positive_of(("A", "a"), "a") == "a"
