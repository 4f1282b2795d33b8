foreach name : [
  '__init__.py',
  '__main__.py',
  '_adamw.py',
  '_bad_values.py',
  '_check.py',
  '_functions.py',
  '_memory.py',
  '_places.py',
  '_scaling.py',
  '_signatures.py',
  '_watch.py',
]
  copies += import('fs').copyfile(
    name,
    install: true,
    install_dir: package_dir / 'torch',
    install_tag: package_tag,
  )
endforeach
subdir('_autocast')
subdir('_diagnose')
