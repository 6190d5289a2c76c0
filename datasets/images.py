"""Your own images: class folders, or a table that gives each file's label."""

_IMAGES = {
    "image_size": 96,
    "resize": "pad",
    "flips": "horizontal",
    "jitter": 8,
    "contrast": 0.2,
    "label_smoothing": 0.1,
}
_FROM_DATA = "pretrained,model,optimizer,image_size,channels,flips,jitter,stain,contrast"
RECIPES = {
    "default": _IMAGES | {"from_data": _FROM_DATA},
    "best": _IMAGES
    | {
        "model": "resnet18",
        "pretrained": "imagenet",
        "image_size": 160,
        "optimizer": "adamw",
        "epochs": 6,
    },
}
